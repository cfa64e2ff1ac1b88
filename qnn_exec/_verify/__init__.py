"""`verify`: does the backend compute what onnxruntime's CPU provider does, and if not, from which node on?"""
