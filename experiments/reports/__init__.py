"""Views of run folders: the terminal, figures, HTML and W&B. The files hold all that they show."""
