import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeverify.cases import strategies
from moeverify.errors import UsageError
from moeverify.ops import case_type, op_names, parse_case

ANY_CASE = st.sampled_from(op_names()).flatmap(lambda op: strategies.cases(case_type(op), 10**6))


def test_a_printed_id_spells_out_the_sizes_and_the_generator():
    case = parse_case("wgrad: seed=7, K=40,N=96,routing=HOT,data=exact,")
    assert case.id == "wgrad:T=33,E=4,top_k=2,N=96,K=40,dtype=bf16,routing=hot,data=exact,seed=7,gen=1"
    assert parse_case("stage2:E=1").top_k == 1


@settings(deadline=None, derandomize=True)
@given(ANY_CASE)
def test_an_id_gives_its_case_back(case):
    assert parse_case(case.id) == case


@settings(deadline=None, derandomize=True, max_examples=300)
@given(ANY_CASE, st.integers(0, 200), st.integers(0, 4), st.text(max_size=4))
def test_a_damaged_id_gives_a_case_or_a_clear_error(case, place, cut, inserted):
    text = case.id[:place] + inserted + case.id[place + cut :]
    try:
        outcome = parse_case(text).id
    except UsageError as error:
        outcome = str(error)
    assert outcome.endswith(",gen=1") or outcome.startswith(f"case {text!r}: ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("wgard:T=1", "unknown op 'wgard'. Did you mean 'wgrad'"),
        ("wgrad:topk=2", "Did you mean 'top_k'"),
        ("wgrad:t=2", "Did you mean 'T'"),
        ("wgrad:routing=hott", "Did you mean 'hot'"),
        ("wgrad:T=1.5", "T must be a whole number"),
        ("wgrad:T=-1", "T must be from 0 to"),
        ("wgrad:T=1,T=2", "T is given twice"),
        ("wgrad:T", "not of the form field=value"),
        ("wgrad:E=2,top_k=3", "top_k=3 is more than E=2"),
        ("wgrad:gen=2", "upgrade"),
        ("wgrad:sequence=linear", "needs data=exact"),
        ("stage1:D=40", "D must be a multiple of 32"),
        ("stage1:swiglu_limit=nan", "swiglu_limit must be from"),
        ("stage2:I=64,inter_dim_pad=64", "leaves nothing"),
    ],
)
def test_errors_name_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_case(text)
