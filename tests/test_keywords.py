import inspect
import warnings

import numpy as np
import pytest

import fei
from fei import sym
from tools.public_api import public_objects

# Records and base classes that fei constructs, or that only a subclass calls.
NOT_CALLED_BY_USERS = {"Dataset", "Emitter", "History", "Kind", "Metric", "Model", "Net", "Optimizer", "Role", "Slot"}
NOT_CALLED_BY_USERS |= {"TensorType", "apply", "schema"}


def has_options(target):
    parameters = inspect.signature(target).parameters.values()
    return any(x.default is not x.empty for x in parameters) and all(x.kind is not x.VAR_KEYWORD for x in parameters)


def test_every_public_callable_with_options_names_the_nearest_keyword():
    checked = 0
    for name, target in public_objects():
        is_error = inspect.isclass(target) and issubclass(target, Exception)
        if callable(target) and not is_error and name.split(".")[-1] not in NOT_CALLED_BY_USERS and has_options(target):
            *_, last = inspect.signature(target).parameters
            with pytest.raises(TypeError, match=f"unexpected keyword argument '{last}x'. Did you mean '{last}'"):
                target(**{f"{last}x": 1})
            checked += 1
    assert checked > 150


def test_the_error_is_a_fei_error_and_lists_the_names_if_none_is_near():
    with pytest.raises(fei.errors.BadArgument, match=r"sum\(\) got an unexpected .* 'dim'. Choose from axis, keep"):
        sym.variable("x").sum(dim=0)


def test_a_type_error_from_inside_is_left_alone():
    def broken(names, item):
        return len(item, wrong=1)

    module = fei.Module(sym.variable("x") * 2, data={"x": (None,)})
    with pytest.raises(TypeError, match="len") as caught:
        module.predict([{"x": np.ones(2)}], make_binding=broken)
    assert not isinstance(caught.value, fei.FeiError)


def test_a_warning_points_at_the_users_line():
    first, second = (sym.fully_connected(sym.variable(name), 1) for name in "ab")
    module = fei.Module(first, data={"a": (1, 1)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fei.Module(second, data={"b": (1, 1)}, share=module)
    assert [warning.filename for warning in caught] == [__file__]
