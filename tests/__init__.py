"""A package, so that none of its folders hides a top-level one of the same name."""

import pytest

pytest.register_assert_rewrite("tests.support")
