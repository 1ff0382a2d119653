import locale

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kairkit.core.text import decode, open_large

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
WORDS = ["café", "Müller", "€5", "“x”", "µm", "°C", "ÅÄÖ", "ß", "½", "œ", "É", "a dog"]


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.sampled_from(UNICODE))
def test_unicode_is_never_taken_for_a_code_page(text, encoding):
    assert decode(f"id,{text}".encode(encoding)) == (f"id,{text}", None)


@seeded
@given(st.lists(st.sampled_from(WORDS), max_size=5), st.integers(0, 3000))
def test_windows_1252_is_read_wherever_its_letters_stand(words, rows):
    text = "id,name\n" + "1,cat\n" * rows + f"2,{' '.join(words)} à\n"
    assert decode(text.encode("cp1252")) == (text, "cp1252")


@seeded
@given(st.binary(max_size=30))
def test_any_bytes_give_a_text(raw):
    assert len(decode(raw).content) <= len(raw)


@pytest.mark.parametrize(
    ("page", "name"), [("cp936", "训练数据"), ("cp932", "画像"), ("cp1251", "я"), ("cp1254", "eğitim")]
)
def test_the_systems_own_code_page_is_read(monkeypatch, page, name):
    monkeypatch.setattr(locale, "getpreferredencoding", lambda _: page)
    text = f'{{"datasets": {{"train": {{"dataroot_H": "D:/{name}", "H_size": 64}}}}}}'
    assert decode(text.encode(page)).content == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_large_file_is_read_line_by_line(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("the 1\r\ncafé 2\n".encode(encoding))
    with open_large(tmp_path / "a.txt") as file:
        assert list(file) == ["the 1\n", "café 2\n"]
