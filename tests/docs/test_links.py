from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, links


def resolves(page, link):
    url = urlsplit(link)
    target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_each_relative_link_leads_to_a_file_and_its_heading(page):
    assert [link for link in links(page) if not urlsplit(link).scheme and not resolves(page, link)] == []
