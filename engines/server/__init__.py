"""An OpenAI-compatible endpoint, in a process of its own so that it never delays a step.

The front process       front.py      starts it, and runs uvicorn there
                        app.py        the routes
                        protocol.py   the bodies of requests
                        answers.py    the bodies and events that answer them
                        client.py     sends jobs to the engine, and turns its tokens into text
                        metrics.py    what Prometheus reads
Between them            link.py       the messages, and the socket that carries them
The engine's process    relay.py      gives jobs to the `Service`, and sends back its tokens
"""
