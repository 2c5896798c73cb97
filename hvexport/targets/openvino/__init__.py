"""The OpenVINO target and its own lowering passes."""
