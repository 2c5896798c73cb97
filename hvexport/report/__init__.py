"""Tables, HTML and JUnit."""
