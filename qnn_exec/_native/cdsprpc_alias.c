/* A library with no code. setup.py names it libcdsprpc.so, which QNN's stubs ask for, and makes it a filter on
   libcdsprpc.so.1, which is all that a distribution installs without its development package. */
typedef int no_translation_unit_may_be_empty;
