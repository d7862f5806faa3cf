import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadArgument, GraphError


def three_layers():
    x = sym.variable("x")
    for _ in range(3):
        x = sym.fully_connected(x, 4, bias=False)
    return x


def test_automatic_names_do_not_depend_on_other_graphs():
    expected = ["x", *(f"fully_connected{i}.weight" for i in range(3))]
    assert three_layers().list_arguments() == three_layers().list_arguments() == expected
    assert three_layers().to_json() == three_layers().to_json()


def test_scopes_nest_and_number_their_own_layers():
    x = sym.variable("x")
    with sym.scope("a"):
        x = sym.fully_connected(x, 2, bias=False)
        with sym.scope("b"):
            x = sym.fully_connected(sym.fully_connected(x, 2, bias=False), 2, bias=False, name="fc")
    assert x.name == "a.b.fc"
    assert x.list_arguments() == ["x", "a.fully_connected0.weight", "a.b.fully_connected0.weight", "a.b.fc.weight"]


def test_a_scope_ends_on_an_error():
    with pytest.raises(BadArgument), sym.scope("a"):
        sym.variable("")
    assert sym.variable("x").name == "x"


def test_automatic_names_avoid_explicit_ones():
    y = sym.fully_connected(sym.fully_connected(sym.variable("x"), 2, bias=False), 2, name="fully_connected0")
    assert y.list_arguments() == ["x", "fully_connected1.weight", "fully_connected0.weight", "fully_connected0.bias"]


def test_a_name_clash_gives_both_lines():
    first = sym.fully_connected(sym.variable("x"), 2, name="fc")
    second = sym.fully_connected(first, 2, name="fc")
    with pytest.raises(GraphError, match=r"(?s)named 'fc.*first = sym.*second = sym"):
        second.list_arguments()


def test_lists_and_internals():
    y = sym.batch_norm(sym.fully_connected(sym.variable("x"), 2, name="fc"), name="bn")
    assert y.list_arguments() == ["x", "fc.weight", "fc.bias", "bn.gamma", "bn.beta"]
    assert y.list_auxiliary_states() == ["bn.running_mean", "bn.running_var"]
    assert (y.list_outputs(), (y + 1).list_outputs()) == (["bn"], ["output"])
    assert sym.group({"b": y, "a": y + 1}).list_outputs() == ["b", "a"]
    assert y.get_internals()["fc"].list_arguments() == ["x", "fc.weight", "fc.bias"]
    with pytest.raises(fei.FeiError, match=r"Did you mean 'fc\.bias'"):
        y.get_internals()["fc.bais"]


def test_attributes():
    w = sym.variable("w", shape=(2, 3), lr_mult=0.5, attrs={"note": "hello"})
    assert (w.attr("note"), w.attr("__lr_mult__"), w.attr("other")) == ("hello", "0.5", None)
    assert (w + 1).attr_dict()["w"] == {"note": "hello", "__shape__": "(2, 3)", "__lr_mult__": "0.5"}


def test_substitute_leaves_the_original_alone():
    y = sym.fully_connected(sym.variable("x"), 2, name="fc")
    z = y.substitute({"x": sym.variable("u") * 2})
    assert set(z.list_arguments()) == {"u", "fc.weight", "fc.bias"}
    assert y.list_arguments() == ["x", "fc.weight", "fc.bias"]
    found = fei.bind({"y": y, "z": z}, data={"x": (1, 3), "u": (1, 3)}).forward({"x": [[2, 4, 6]], "u": [[1, 2, 3]]})
    np.testing.assert_array_equal(found["y"], found["z"])


def test_networkx_has_an_edge_for_each_input():
    x = sym.variable("x")
    assert list(sym.add(x, x, name="sum").to_networkx().edges) == [("x", "sum", 0), ("x", "sum", 1)]


@pytest.mark.parametrize("use", [bool, list, np.asarray])
def test_a_symbol_has_no_value(use):
    with pytest.raises(GraphError, match="a symbol"):
        use(sym.variable("x"))
