"""INT8 against F32."""
