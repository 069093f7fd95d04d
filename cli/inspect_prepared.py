"""`draftcache inspect` on prepared data: a report, one sample, or a page with both."""

import json
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec

from ..cache.inspect import estimate_cache
from ..core.console import format_bytes, note, printable
from ..core.store import Location, atomic_file, expanded
from ..prep.prepared.format import Prepared, open_prepared
from ..prep.prepared.inspect import PreparedReport, SampleText, inspect_prepared, sample_texts
from .output import print_view, sample_lines, visible

_BAR_WIDTH = 40
_SAMPLES_ON_PER_PAGE = 8


class _CacheToCome(msgspec.Struct, frozen=True):
    stored_tokens: int
    bytes_by_codec: dict[str, int]


def show(
    path: Location, *, sample: int | None = None, html: Path | None = None, as_json: bool = False
) -> None:
    prepared = open_prepared(path)
    chosen = [] if sample is None else list(sample_texts(prepared, [sample]))
    if chosen:
        print_view(msgspec.to_builtins(chosen[0]) if as_json else sample_lines(chosen[0]))
    if chosen and not html:
        return
    report, cache = inspect_prepared(path), _cache_to_come(prepared)
    if not chosen:
        fields = {"kind": "prepared", **msgspec.to_builtins(report), "cache": cache}
        print_view(fields if as_json else _report_lines(prepared, report, cache))
    if html:
        _write_page(expanded(html), prepared, report, cache, chosen)


def _cache_to_come(prepared: Prepared) -> _CacheToCome | None:
    shape = prepared.manifest.shape
    if shape is None:
        return None
    return _CacheToCome(*estimate_cache(prepared, shape.num_layers, shape.hidden_size))


def _report_lines(
    prepared: Prepared, report: PreparedReport, cache: _CacheToCome | None
) -> Iterator[str]:
    commit = f" at {report.revision[:12]}" if report.revision else ""
    yield printable(f"{prepared.store}: prepared data for {report.model}{commit}")
    if report.template_arguments:
        yield f"Template arguments: {json.dumps(report.template_arguments)}"
    yield from map(printable, report.lines())
    yield from report.sample_lines(report.max_length)

    lengths = report.lengths
    span = f"{lengths.shortest:,} to {lengths.longest:,} tokens"
    yield f"\nSamples by length ({span}, median {lengths.median:,}):"
    tallest = max(each.samples for each in lengths.histogram)
    for each in lengths.histogram:
        bar = "█" * -(-each.samples * _BAR_WIDTH // tallest)
        yield f"  {each.low:>7,} to {each.high:<7,} {each.samples:>9,} {bar}".rstrip()

    if cache is None:
        yield "\nThe size of its cache is not known, because the model came without a config."
        return
    yield f"\nA cache with extract's defaults would store {cache.stored_tokens:,} tokens:"
    for codec, size in cache.bytes_by_codec.items():
        yield f"  --codec {codec:<10}{format_bytes(size):>10}"


def _write_page(
    path: Path,
    prepared: Prepared,
    report: PreparedReport,
    cache: _CacheToCome | None,
    chosen: list[SampleText],
) -> None:
    spread = {n * prepared.samples // _SAMPLES_ON_PER_PAGE for n in range(_SAMPLES_ON_PER_PAGE)}
    others = sample_texts(prepared, sorted(spread - {each.index for each in chosen}))
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"visible": visible, "bytes": format_bytes, "number": "{:,}".format}
    layout = files(__package__).joinpath("prepared_page.html.jinja").read_text(encoding="utf-8")
    page = pages.from_string(layout).render(
        location=str(prepared.store), report=report, cache=cache, samples=[*chosen, *others]
    )
    with atomic_file(path) as file:
        file.write(page.encode())
    note(f"Wrote {path}.")
