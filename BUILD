# Uses the Python rules that are built into Bazel before version 9.
# The packages in setup.cfg come from the Python that Bazel finds on PATH:
#   . .venv/bin/activate && bazel test //...

package(default_visibility = ["//visibility:public"])

py_library(
    name = "library",
    srcs = glob(["tfmulti/**/*.py"]),
    data = ["tfmulti/py.typed"],
    imports = ["."],
)

py_binary(
    name = "cli",
    srcs = ["tfmulti/__main__.py"],
    main = "tfmulti/__main__.py",
    deps = [":library"],
)

[
    py_binary(
        name = path[len("examples/"):-len(".py")],
        srcs = depset([path, "examples/idx.py"]).to_list(),
        imports = ["examples"],
        main = path,
        deps = [":library"],
    )
    for path in glob(["examples/*.py"], exclude = ["examples/idx.py"])
]

[
    py_test(
        name = room + "_test",
        size = "large",
        srcs = glob(["tests/**/*.py"]),
        args = ["tests/" + room],
        data = glob(["tests/**/*.c", "tests/**/*.h", "examples/*", "benchmarks/*.py", "docs/*.md"]) + [
            "README.md",
            "pyproject.toml",
        ],
        main = "tests/__main__.py",
        tags = ["local"],
        deps = [":library"],
    )
    for room in depset([path.split("/")[1] for path in glob(["tests/*/test_*.py"], exclude = ["tests/gpu_path/*"])]).to_list()
]
