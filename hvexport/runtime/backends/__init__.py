"""Running a model on each runtime. `registry` lists the back ends."""
