"""Shows that the check for import circles can fail, and what it lets pass."""

import tempfile
import unittest
from pathlib import Path

from circles import Crate, circles


def count(files: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        for name, code in ({"lib.rs": "mod a;\nmod b;\npub use a::A;\n"} | files).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(code)
        return len(list(circles(Crate(Path(folder)).graph())))


class Circles(unittest.TestCase):
    def test_a_circle_is_found_however_it_is_spelt(self) -> None:
        for back in ["use crate::A;", "use super::{a::{self, A as C}};", "use crate::a::*;", "fn f(_: crate::a::A) {}"]:
            self.assertTrue(count({"a.rs": "use crate::b::B;", "b.rs": back}), back)

    def test_a_child_must_not_use_a_parent_that_uses_it(self) -> None:
        self.assertTrue(count({"a/mod.rs": "mod x;\nfn f() { x::g() }", "a/x.rs": "use super::f;"}))

    def test_folders_import_one_way_even_if_their_files_do(self) -> None:
        files = {
            "a/mod.rs": "mod x;\nmod y;",
            "a/x.rs": "use crate::b::B;",
            "a/y.rs": "",
            "b.rs": "use crate::a::y::Y;",
        }
        self.assertEqual(count(files), 1)

    def test_comments_strings_tests_and_other_crates_do_not_count(self) -> None:
        tests = "#[cfg(test)]\nmod tests {\n    use crate::A;\n}\n"
        for back in ["/// [`crate::A`]", 'const S: &str = "crate::A";', "use other::a::A;", tests]:
            self.assertEqual(count({"a.rs": "use crate::b::B;", "b.rs": back}), 0, back)


if __name__ == "__main__":
    unittest.main()
