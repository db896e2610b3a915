"""The OpenAI API in front of Triton, and a page to try the models on."""
