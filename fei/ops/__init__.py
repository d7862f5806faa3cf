"""The built-in operators, exported by `fei.sym`. Imports run one way: base < math < tensor < nn.

Each file holds one family: `Op` classes, then the public `@function`s that apply them. An operator's `gradient` rule
is its vector-Jacobian product (VJP), and its `expand` rule is its decomposition into other operators. Helpers
without `@function` are mostly for use inside such rules, where shapes and dtypes are known.
"""
