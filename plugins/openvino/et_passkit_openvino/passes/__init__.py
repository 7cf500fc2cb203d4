"""The passes of the target ``openvino``."""
