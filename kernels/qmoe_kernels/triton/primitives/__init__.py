"""Small device functions: conversions, element codes, and numbers of any dtype."""
