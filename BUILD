package_group(
    name = "product",
    packages = ["//..."],
)
