from dataclasses import fields

from cucssod import methods
from cucssod.methods.settings.registry import METHOD_SPECS, MethodSpec


def test_method_specs_equal_the_class_variables_of_the_built_in_methods():
    def build_spec(method_class):
        return MethodSpec(**{field.name: getattr(method_class, field.name) for field in fields(MethodSpec)})

    for task, classes in methods.BUILT_IN.items():
        assert list(METHOD_SPECS[task].items()) == [(name, build_spec(method)) for name, method in classes.items()]


def test_package_exports_every_name_in_all():
    assert all(getattr(methods, name) for name in methods.__all__) and not hasattr(methods, "Unknown")
