"""Which KV pages are free, and how many sequences share each of the others."""

from collections import Counter
from collections.abc import Callable, Sequence

from mir_graph.errors import PoolExhaustedError
from mir_graph.models.limits import PAGE_SLOTS, pages_for


class PageList:
    """One sequence's pages. The device's page table has the first `published` of them right."""

    __slots__ = ("ids", "length", "published")

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.length = self.published = 0


class PagePool:
    def __init__(self, count: int, copy_page: Callable[[int, int], None]) -> None:
        self.count = count
        self.free = list(reversed(range(count)))
        self.users = [0] * count
        self._copy_page = copy_page

    def _shared_tail(self, pages: PageList) -> int | None:
        """The partly filled page that the next token goes to, if others use it too."""
        index, used = divmod(pages.length, PAGE_SLOTS)
        return pages.ids[index] if used and self.users[pages.ids[index]] > 1 else None

    def reserve(self, growth: Sequence[tuple[PageList, int]]) -> None:
        """Gives each list pages of its own for that many more tokens: all of them, or none."""
        needed = sum(max(0, pages_for(p.length + more) - len(p.ids)) for p, more in growth)
        tails = Counter(self._shared_tail(pages) for pages, _ in growth)
        # If all the users of a page append, the last of them keeps it.
        needed += sum(min(n, self.users[page] - 1) for page, n in tails.items() if page is not None)
        if needed > len(self.free):
            raise PoolExhaustedError(
                f"the step needs {needed} more KV page(s) of {PAGE_SLOTS} tokens, and "
                f"{len(self.free)} of {self.count} are free: close or truncate a sequence, or "
                "load with a larger kv_tokens"
            )
        for pages, more in growth:
            if (shared := self._shared_tail(pages)) is not None:
                index, own = pages.length // PAGE_SLOTS, self._take()
                self._copy_page(shared, own)
                pages.published = min(pages.published, index)
                pages.ids[index] = own
                self.users[shared] -= 1
            while len(pages.ids) < pages_for(pages.length + more):
                pages.ids.append(self._take())

    def _take(self) -> int:
        page = self.free.pop()
        self.users[page] = 1
        return page

    def share(self, pages: PageList) -> PageList:
        twin = PageList()
        twin.ids, twin.length = pages.ids[: pages_for(pages.length)], pages.length
        twin.published = min(pages.published, len(twin.ids))
        for page in twin.ids:
            self.users[page] += 1
        return twin

    def truncate(self, pages: PageList, length: int) -> None:
        pages.length, kept = length, pages_for(length)
        pages.published = min(pages.published, kept)
        while len(pages.ids) > kept:
            page = pages.ids.pop()
            self.users[page] -= 1
            if not self.users[page]:
                self.free.append(page)
