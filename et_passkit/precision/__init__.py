"""Choose each layer's precision on the fake-quantized graph, with no lowering."""
