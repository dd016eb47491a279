"""A model behind llama.cpp's server, or one with OpenAI's completions API."""
