"""From each kind of MODEL to a module that is ready to run and to trace."""
