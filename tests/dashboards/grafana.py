"""What Grafana does with the constructs that these dashboards use, after its source code.

Any other construct fails, so that nothing goes unchecked.
"""

import json
import math
import re
from collections import defaultdict
from itertools import chain
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

from tests.dashboards.history import epoch
from tests.support.tools import ROOT, seconds_in

DASHBOARDS = {
    dashboard["uid"]: dashboard
    for dashboard in (json.loads(f.read_text()) for f in sorted(ROOT.glob("dashboards/*.json")))
}
ALL = ["All"]
# The rows of the grid that a window of 720 pixels shows under Grafana's bars and the filters.
FIRST_SCREEN = 14
_GRID_PIXELS, _TABLE_FRAME_PIXELS, _ROW_PIXELS = 38, 84, 34
_VARIABLE = re.compile(r"\$([a-z_]\w*)|\$\{(\w+)(?:\.fields\.(\w+))?(?::(\w+))?\}")


class Cell(NamedTuple):
    value: object
    text: str
    colour: str | None = None
    link: str | None = None


def _mapped(mapping, value):
    """The text and colour that one value mapping gives, if it matches."""
    kind, options = mapping["type"], mapping["options"]
    if kind == "special":
        assert options["match"] == "null+nan"
        return value is None and options["result"]
    if kind == "value":
        return options.get(f"{value:g}" if isinstance(value, float) else value)
    if kind == "range":
        return value is not None and options["from"] <= value <= options["to"] and options["result"]
    assert kind == "regex"
    pattern = re.sub(r"^/(.*)/g$", r"\1", options["pattern"])
    text = re.sub(r"\$(\d)", r"\\g<\1>", options["result"]["text"])
    return (
        value is not None and re.search(pattern, value) and {"text": re.sub(pattern, text, value)}
    )


def _cell(value, config, link=None):
    if isinstance(value, float) and math.isnan(value):
        value = None
    for mapping in config.get("mappings", ()):
        if result := _mapped(mapping, value):
            return Cell(value, result["text"].strip(), result.get("color"), link)
    text = f"{value:g}" if isinstance(value, float) else (value or "").strip()
    return Cell(value, text, config.get("color", {}).get("fixedColor"), link)


def _legend(template, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda found: labels.get(found[1], ""), template)


def _merge(frames):
    """Each row joins the earlier rows that it does not contradict, or else is added."""
    assert all(frames), "a result without `row` makes Grafana compare all rows in pairs"
    by_key = defaultdict(list)
    for row in chain(*frames):
        earlier = by_key[row["row"]]
        matches = [old for old in earlier if all(old.get(k, v) == v for k, v in row.items())]
        for old in matches:
            old |= row
        if not matches:
            earlier.append(row)
    return list(chain(*by_key.values()))


def _transform(rows, columns, name, options):
    """The rows and columns after one transformation."""
    match name, options:
        case "filterByValue", {"filters": [{"fieldName": field, "config": {"id": "isNotNull"}}]}:
            return [row for row in rows if field in row], columns
        case "sortBy", {"sort": [{"field": field}]}:
            assert len(rows) == 1 or all(field in row for row in rows), f"a row lacks {field}"
            return sorted(rows, key=lambda row: row.get(field)), columns
        case "filterFieldsByName", {"include": {"names": names}}:
            return rows, [each for each in columns if each in names]
        case "groupBy", {"fields": fields}:
            assert {fields[each]["operation"] for each in columns} == {"groupby"}
            return list({tuple(map(row.get, columns)): row for row in rows}.values()), columns
        case "limit", {"limitField": limit}:
            return rows[:limit], columns
        case "organize", {"indexByName": places}:
            return rows, sorted(columns, key=places.__getitem__)
    raise AssertionError(f"no stand-in for {name}: {options}")


class View:
    """A dashboard, opened for the hours before a minute of the simulation."""

    def __init__(self, server, uid, minute, hours=4, **chosen):
        self._server, self._minute, self._hours = server, minute, hours
        self.dashboard = DASHBOARDS[uid]
        self._end, self._seconds = epoch(minute), round(hours * 3600)
        self._start = self._end - self._seconds
        self._variables = {each["name"]: each for each in self.dashboard["templating"]["list"]}
        assert chosen.keys() <= self._variables.keys()
        self.options, self.values = {}, {"datasource": ["chosen-source"]}
        for name, variable in self._variables.items():
            if variable["type"] == "query":
                self.options[name] = self._options(variable)
                first = ALL if variable["includeAll"] else [*self.options[name], ""][:1]
                value = chosen.get(name, first)
                self.values[name] = [value] if isinstance(value, str) else value
                assert variable["multi"] or (len(self.values[name]) == 1 and value != ALL)

    @classmethod
    def of_link(cls, server, url, minute, hours=None):
        """As an alert writes it, or a dashboard."""
        parts = urlsplit(url)
        uid = parts.path.lstrip("/").removeprefix("d/")
        query = parse_qs(parts.query, keep_blank_values=True, strict_parsing=bool(parts.query))
        chosen = {name[4:]: values for name, values in query.items() if name.startswith("var-")}
        hours = hours or seconds_in(DASHBOARDS[uid]["time"]["from"]) / 3600
        return cls(server, uid, minute, hours, **chosen)

    def follow(self, url):
        query = parse_qs(urlsplit(url).query)
        assert (query["from"], query["to"]) == ([f"{self._start}"], [f"{self._end}"])
        assert query["var-datasource"] == self.values["datasource"]
        return self.of_link(self._server, url, self._minute, self._hours)

    def first_screen(self):
        """{title: a figure, or the rows that show without scrolling}"""
        shown = {}
        for panel in self.dashboard["panels"]:
            y, height = panel["gridPos"]["y"], panel["gridPos"]["h"]
            if y + height <= FIRST_SCREEN and panel["type"] in ("stat", "table"):
                content = self[panel["title"]]
                fit = (_GRID_PIXELS * height - _TABLE_FRAME_PIXELS) // _ROW_PIXELS
                shown[panel["title"]] = content[:fit] if panel["type"] == "table" else content
        return shown

    def page_links(self):
        return {
            link["title"]: self._url(link["url"] + "&${__url_time_range}" * link["keepTime"], {})
            for link in self.dashboard["links"]
        }

    def expr(self, text):
        def value(found):
            name = found[1]
            if name in ("__range", "__range_s"):
                return f"{self._seconds}{'s' * (name == '__range')}"
            variable, values = self._variables[name], self.values[name]
            if not variable["multi"]:
                return values[0].replace("\\", "\\\\")
            if values == ALL:
                if "allValue" in variable:
                    return variable["allValue"]
                values = list(self.options[name])
            escaped = [
                re.sub(r"[$^*{}\[\]'+?.()|]", r"\\\\\g<0>", each.replace("\\", "\\" * 4))
                for each in values
            ]
            return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"

        return _VARIABLE.sub(value, text)

    def _url(self, template, row):
        def value(found):
            _, name, column, form = found.groups()
            if name == "__url_time_range":
                return f"from={self._start}&to={self._end}"
            if (name, form) == ("__data", "percentencode"):
                return quote(row[column], safe="")
            if form == "percentencode":
                return quote(self.values[name][0], safe="")
            assert form == "queryparam"
            return "&".join(f"var-{name}={quote(each, safe='')}" for each in self.values[name])

        return _VARIABLE.sub(value, template)

    def _instant(self, expr):
        return self._server.get("query", query=self.expr(expr), time=self._end)["result"]

    def _range(self, expr):
        times = {"start": self._start, "end": self._end, "step": 60}
        return self._server.get("query_range", query=self.expr(expr), **times)["result"]

    def _options(self, variable):
        """{value: text}"""
        if found := re.fullmatch(r"label_values\((.+),\s*(\w+)\)", variable["query"]):
            parameters = {"match[]": self.expr(found[1]), "start": self._start, "end": self._end}
            return {
                each: each for each in self._server.get(f"label/{found[2]}/values", **parameters)
            }
        pattern = re.compile(variable["regex"].strip("/").replace("(?<", "(?P<"))
        options = {}
        for series in self._instant(re.fullmatch(r"query_result\((.+)\)", variable["query"])[1]):
            found = pattern.search(",".join(f'{k}="{v}"' for k, v in series["metric"].items()))
            if found:
                groups = found.groupdict() or {"value": found[1], "text": found[1]}
                options[groups["value"]] = groups["text"]
        return options

    def annotations(self, name):
        """(title, text, seconds of the first event)"""
        (query,) = (each for each in self.dashboard["annotations"]["list"] if each["name"] == name)
        return {
            (
                _legend(query["titleFormat"], series["metric"]),
                _legend(query["textFormat"], series["metric"]),
                float(value) / 1000 if query["useValueForTime"] else at,
            )
            for series in self._range(query["expr"])
            for at, value in (
                series["values"] if query["useValueForTime"] else series["values"][:1]
            )
        }

    def __getitem__(self, title):
        (panel,) = (each for each in self.dashboard["panels"] if each["title"] == title)
        draw = {
            "stat": self._stat,
            "table": self._table,
            "timeseries": self._lines,
            "state-timeline": self._lines,
        }
        return draw[panel["type"]](panel)

    def panels(self):
        return {panel["title"]: self[panel["title"]] for panel in self.dashboard["panels"]}

    def _stat(self, panel):
        (target,) = panel["targets"]
        assert (target["instant"], target["range"]) == (True, False)
        (value,) = [float(each["value"][1]) for each in self._instant(target["expr"])] or [None]
        return _cell(value, panel["fieldConfig"]["defaults"])

    def _lines(self, panel):
        """{legend: {seconds: cell}}"""
        lines, defaults = {}, panel["fieldConfig"]["defaults"]
        for override in panel["fieldConfig"]["overrides"]:
            assert override["matcher"]["id"] == "byFrameRefID"
            assert override["matcher"]["options"] in [each["refId"] for each in panel["targets"]]
        for target in panel["targets"]:
            assert (target["instant"], target["range"]) == (False, True)
            for series in self._range(target["expr"]):
                name = _legend(target["legendFormat"], series["metric"]).strip()
                assert name not in lines, f"two lines are called {name}"
                lines[name] = {at: _cell(float(value), defaults) for at, value in series["values"]}
        return lines

    def _table(self, panel):
        """Rows of {heading: cell}, as sorted."""
        assert len(panel["targets"]) > 1, "Grafana would call a lone query's column just Value"
        frames = []
        for target in panel["targets"]:
            assert (target["instant"], target["range"], target["format"]) == (True, False, "table")
            result, value = self._instant(target["expr"]), f"Value #{target['refId']}"
            blank = {label: "" for series in result for label in series["metric"]}
            frames.append([blank | s["metric"] | {value: float(s["value"][1])} for s in result])
        merge, *steps = panel["transformations"]
        assert merge["id"] == "merge"
        columns = sorted({name for frame in frames for name in frame[0]})
        rows = _merge(frames)
        for step in steps:
            rows, columns = _transform(rows, columns, step["id"], step["options"])

        configs = {}
        for override in panel["fieldConfig"]["overrides"]:
            kind, text = override["matcher"]["id"], override["matcher"]["options"]
            pattern = {"byName": re.escape(text), "byRegexp": text}[kind]
            settings = {each["id"]: each["value"] for each in override["properties"]}
            configs |= {name: settings for name in columns if re.fullmatch(pattern, name)}
        return [self._row({name: row.get(name) for name in columns}, configs) for row in rows]

    def _row(self, row, configs):
        # A link gets a cell's text, after mappings.
        texts = {name: _cell(value, configs[name]).text for name, value in row.items()}
        cells = {}
        for name, value in row.items():
            config = configs[name]
            assert texts[name], f"{name} is blank in {row}"
            if not config.get("custom.hidden"):
                (url,) = [self._url(each["url"], texts) for each in config.get("links", ())] or [
                    None
                ]
                cells[config["displayName"]] = _cell(value, config, url)
        return cells
