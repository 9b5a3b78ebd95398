"""The asyncio actors that drive the scheduler in real time."""
