"""Makes a test of each ONNX node case, and marks the cases that are known to fail."""

import re

import pytest
import whaam


def name_of(case):
    return case.name.removeprefix("test_")


def excuse_marks(name, excuses):
    """The marks for a test, given the reasons for failing by patterns of whole names.

    An excused test has to fail, so that an excuse cannot outlive its cause.
    """
    for pattern, reason in excuses.items():
        if re.fullmatch(pattern, name):
            failures = (AssertionError, whaam.Error)
            return [pytest.mark.xfail(reason=reason, raises=failures, strict=True)]
    return []


def as_parameters(cases, excuses):
    parameters = []
    for case in cases:
        name = name_of(case)
        parameters.append(pytest.param(case, id=name, marks=excuse_marks(name, excuses)))
    return parameters


def unused_excuses(parameters, excuses):
    names = [parameter.id for parameter in parameters]
    unused = []
    for pattern in excuses:
        if not any(re.fullmatch(pattern, name) for name in names):
            unused.append(pattern)
    return unused
