"""The entrances that ``et_passkit`` exports. Each is a thin way into the layers below."""
