"""Views of run folders: figures, HTML and W&B. They hold no result that the files do not."""
