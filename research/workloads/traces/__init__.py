"""One reader for every trace: `files` finds rows, `formats` names their columns, `cells` reads the values."""
