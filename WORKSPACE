workspace(name = "tfmulti")
