"""The parts of a layer. Each is built from its spec and a `Loader`, and maps rows to rows.

On the CPU kernels, a row's bits must not depend on the other rows of the step. So a part leaves all
sums and all transcendental functions to the kernels. It uses torch only for +, -, *, / and sqrt of
single elements, which are rounded the same way wherever they stand in a tensor.
"""
