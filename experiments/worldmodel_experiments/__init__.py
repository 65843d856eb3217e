"""The episodes behind the bundled configs. They use the public API only, so copy one to start your own."""
