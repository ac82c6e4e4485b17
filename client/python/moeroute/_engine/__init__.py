"""What any engine's plugin needs.

A plugin describes each MoE layer with a `LayerSpec`, and gets a `Layer` of the user's mode for it.
Its hooks then call that layer with one `Step` for each forward pass.
"""
