import pandas as pd
import pytest

from nbkit import DataError, plan


def read_sizes(sizes):
    table = plan({"web": 1, "code": 1}, sizes, 2)
    return (1 / table["epochs"]).round().to_dict()


@pytest.mark.parametrize(
    "text",
    [
        "source,tokens\nweb,1.4T\ncode,300B\n",
        "web,1.4T\ncode,300B\n",
        "Sizes;2025\nsource;tokens\nweb;1.4T\ncode;300B\n",
        "Corpus,May\nAuthor,a script\nsource,tokens (B)\nweb,1400\ncode,300\n",
        "tokens,source\n1.4T,web\n300B,code\n",
        "Sizes\n TOKENS ;Size (GB); Dataset \n1,4T;5000;web\n300B;900;code\n",
        "notes,Source,Tokens (billions)\nold,web,1400\nnew,code,300\n",
        "source,tokens (T)\nweb,1.4\ncode,0.3\nTotal,1.7\n",
        "source,tokens\nTOTAL,1.7T\nweb,1.4T\ncode,300B\n",
        'name,token_count\nweb,"1,400,000,000,000"\ncode,3e11\n',
    ],
)
def test_size_tables(tmp_path, text):
    (tmp_path / "sizes.csv").write_text(text)
    assert read_sizes(tmp_path / "sizes.csv") == {"web": 14 * 10**11, "code": 3 * 10**11}


@pytest.mark.parametrize(
    ("header", "unit"),
    [
        *[(header, 1) for header in ("tokens (cl100k)", "T5 tokens", "tokens (Llama 7B)", "tokens_o200k")],
        *[(header, 10**9) for header in ("tokens [B]", "tokens_b", "B tokens", "T5 tokens (billions)")],
        ("Millions of tokens", 10**6),
    ],
)
def test_only_a_unit_in_the_header_multiplies(header, unit):
    table = plan({"web": 1}, pd.DataFrame({"source": ["web"], header: [300]}), 600 * unit)
    assert table.loc["web", "epochs"] == 2


def test_sizes_in_memory():
    series = pd.Series({"web": "2K", "code": 5})
    for sizes in (dict(series), series, series.to_frame("tokens"), series.rename("size").reset_index()):
        assert read_sizes(sizes) == {"web": 2000, "code": 5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,tokens\nweb,1.4\n", "row 2: expected a name and a whole number"),
        ("source,tokens\nweb,5\ncode,\n", "row 3: expected a name and a whole number"),
        ("source,tokens\nweb,-5\n", "row 2: expected a name and a whole number"),
        ("source;tokens\nweb;12.000\n", "thousands or decimals"),
        ("source,tokens\nweb,5\nweb,6\n", "'web' appears more than once"),
        ("source,train tokens,val tokens\nweb,5,6\n", "one named `tokens`"),
        ("source,size (GB)\nweb,5\n", "one named `tokens`"),
        ("source,tokens (GPT-2; B)\nweb,5\ncode,6\n", "may be a unit"),
        ("source,tokens\nweb,0\n", "no source has any tokens"),
    ],
)
def test_bad_size_tables(tmp_path, text, message):
    (tmp_path / "sizes.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_sizes(tmp_path / "sizes.csv")
