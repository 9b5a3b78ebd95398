"""Views of run folders: figures, HTML and W&B. Nothing here holds a result that the files do not."""
