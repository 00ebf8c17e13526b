"""The model inside other libraries: transformers' Auto classes and pipeline, LangChain and LlamaIndex."""
