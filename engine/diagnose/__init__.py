"""Why a token is broken, and what is wrong with the model as a whole."""
