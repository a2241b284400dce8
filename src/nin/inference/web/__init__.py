"""`demo.html`: one page that holds a model and runs it in the browser."""
