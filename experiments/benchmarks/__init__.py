"""Side-by-side timings against other libraries, and other measurements too slow for the tests."""
