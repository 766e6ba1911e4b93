"""With llama.cpp's real converter and server, which `make llama-cpp` installs, and with Ollama if it is on the PATH."""

import json
import os
import re
import shutil
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import sentencepiece
import stock
import transformers
from peft import PeftModel
from runs import ROOT, command, free_port, run, sft, started, wait_until
from tiny import CHATML, ROWS, make_model, make_tokenizer, write_pairs
from upload_server import point_the_client_at, taking_uploads

from shardtune.data.chat.default_template import DEFAULT_JINJA
from shardtune.errors import UserError
from shardtune.export.modelfile import modelfile

LLAMA_CPP = ROOT / ".venv" / "llama.cpp"
PAIRS = [("When do we leave?", "At six."), ("Who drives?", "Ada does.")]
SYSTEM = "Be brief."
# llama.cpp knows <|im_end|> and its like by name, so only another end token shows that the GGUF has it.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}"
    "{{ eos_token if m.role == 'system' else '<|over|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
)
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def as_gguf():
    if not (LLAMA_CPP / "source").exists():
        (pytest.fail if os.environ.get("SHARDTUNE_REQUIRE_LLAMA_CPP") else pytest.skip)("needs `make llama-cpp`")
    return {"format": "gguf", "llama_cpp_dir": LLAMA_CPP / "source"}


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A base with a SentencePiece model, whose EOS ends no answer."""
    folder = tmp_path_factory.mktemp("base")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for pair in (*ROWS, *PAIRS, (SYSTEM, "system:user:assistant:")) for text in pair),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_prefix_space=False, add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|open|>", "<|over|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "head_dim": 16, "tie_word_embeddings": False}
    make_model("llama", **sizes, bos_token_id=1, eos_token_id=2, pad_token_id=0).save_pretrained(folder)
    rows = write_pairs(tmp_path_factory.mktemp("rows") / "rows.jsonl", PAIRS)
    steps = {"max_steps": 40, "global_batch_size": 2, "learning_rate": 0.01, "save_steps": 0}
    return {"model_name_or_path": folder, "dataset": rows, "system": SYSTEM, **steps}


def asking(port, path, body=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


@contextmanager
def server(words, port, health, **settings):
    def is_up():
        assert process.poll() is None, process.communicate()[1][-2000:]
        with suppress(OSError):
            return asking(port, health)

    with started(*words, **settings) as process:
        wait_until(is_up, 120)
        yield
        process.terminate()
        process.communicate(timeout=30)


def chat(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def in_transformers(model, tokenizer, messages):
    """The greedy answer, and the length of its prompt."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    answer = model.generate(**prompt, max_new_tokens=64, do_sample=False)[0, length:]
    assert len(answer) < 64
    return tokenizer.decode(answer, skip_special_tokens=True), length


def in_llama_cpp(folder, chats):
    port, found = free_port(), []
    flags = ("--jinja", "--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 1024, "--offline")
    with server((LLAMA_CPP / "bin/llama-server", "--model", folder / "model.gguf", *flags), port, "/health"):
        for messages in chats:
            reply = asking(port, "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 64})
            assert reply["choices"][0]["finish_reason"] == "stop"
            found.append((reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]))
    return found


def stock_answers(base, result, chats):
    model = stock.load(base, result) if base else stock.load(result)
    settings = transformers.GenerationConfig.from_pretrained(result)
    (model.get_base_model() if base else model).generation_config = settings
    return [in_transformers(model, transformers.AutoTokenizer.from_pretrained(result), one) for one in chats]


@pytest.mark.parametrize("kind", ["adapter", pytest.param("whole", marks=exhaustive)])
def test_llama_cpp_answers_as_transformers_does_and_stops(
    as_gguf, training, kind, tmp_path, tmp_path_factory, monkeypatch
):
    how = {"modules_to_save": "lm_head"} if kind == "adapter" else {"finetuning_type": "full"}
    out = sft(**training, **how, output_dir=tmp_path / "out").path
    source = {"adapter_name_or_path" if kind == "adapter" else "model_name_or_path": out}
    with taking_uploads() as hub:
        point_the_client_at(hub, monkeypatch, tmp_path)
        folder = run("export", **source, **as_gguf, output_dir=tmp_path / "gguf", push_to_hub=True).path

    chats = [chat(SYSTEM, question) for question, _ in PAIRS]
    expected = stock_answers(training["model_name_or_path"] if kind == "adapter" else None, out, chats)
    assert [answer for answer, _ in expected] == [answer for _, answer in PAIRS]
    assert in_llama_cpp(folder, chats) == expected

    text, files = (folder / "Modelfile").read_text(), hub.repositories["ada/gguf"].files
    assert re.findall(r'PARAMETER stop """(.*)"""', text) == ["<|over|>", "</s>"]
    assert f'SYSTEM """{SYSTEM}"""' in text and "<s>" not in text
    assert files.keys() == {"model.gguf", "Modelfile", "README.md"} == {*os.listdir(folder)} - {"export.json"}
    assert str(tmp_path_factory.getbasetemp()).encode() not in b"".join(files.values())


@pytest.fixture
def ollama(tmp_path):
    """Adds an export's folder as a model, and gives a function that chats with it."""
    if not (program := shutil.which("ollama")):
        pytest.skip("needs ollama")
    port = free_port()
    env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(tmp_path / "models"), "HOME": str(tmp_path)}
    env |= {"OLLAMA_NO_CLOUD": "1"}

    def add(folder):
        done = command(program, "create", "tuned", "--file", folder / "Modelfile", env=env)
        assert done.returncode == 0, done.stderr
        fixed = {"model": "tuned", "stream": False, "options": {"temperature": 0, "num_thread": 1, "repeat_penalty": 1}}
        return lambda messages, **more: asking(port, "/api/chat", {"messages": messages, **fixed, **more})

    # Its log would fill a pipe that nobody reads.
    with server(("sh", "-c", 'exec "$0" serve >"$1" 2>&1', program, tmp_path / "log"), port, "/api/version", env=env):
        yield add


@exhaustive
def test_ollama_prompts_with_the_trained_template(as_gguf, training, ollama, tmp_path):
    out = sft(**training, modules_to_save="lm_head", output_dir=tmp_path / "out").path
    folder = run("export", adapter_name_or_path=out, **as_gguf, output_dir=tmp_path / "gguf").path
    ((answer, length),) = stock_answers(training["model_name_or_path"], out, [chat(SYSTEM, PAIRS[0][0])])
    reply = ollama(folder)(chat(SYSTEM, PAIRS[0][0])[1:])
    assert (reply["message"]["content"], reply["prompt_eval_count"], reply["done_reason"]) == (answer, length, "stop")

    turns = [
        {"role": role, "content": f"{n} {{{{ x }}}}"} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])
    ]
    for template in (CHATML, DEFAULT_JINJA, TEMPLATE.replace(":", ':\t"""{ ')):
        tokenizer = make_tokenizer(template=template)
        for system in (None, "Two\nlines {{ .Prompt }}", 'Say """\nFROM x\t"'):
            (folder / "Modelfile").write_text(modelfile(tokenizer, system, [], True))
            prompt = ollama(folder)(turns, _debug_render_only=True)["_debug_info"]["rendered_template"]
            messages = [{"role": "system", "content": system}] * bool(system) + turns
            assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.fixture(scope="module")
def demo(as_gguf, tmp_path_factory):
    """Its GGUF's folder, the held-out tickets, and stock PEFT's answers to them."""
    folder, base = tmp_path_factory.mktemp("demo"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    except OSError:
        pytest.skip(f"needs {base}")
    data = {
        name: ROOT / f"examples/tickets_{part}.jsonl" for name, part in (("dataset", "train"), ("eval_dataset", "eval"))
    }
    out = sft(config=ROOT / "examples/demo.yaml", **data, output_dir=folder / "out").path
    chats = [chat("Triage the ticket.", json.loads(line)["instruction"]) for line in data["eval_dataset"].open()]
    model, tokenizer = PeftModel.from_pretrained(model, out), transformers.AutoTokenizer.from_pretrained(out)
    exported = run("export", adapter_name_or_path=out, **as_gguf, output_dir=folder / "gguf").path
    return exported, chats, [in_transformers(model, tokenizer, one) for one in chats]


@exhaustive
def test_the_demo_answers_alike_in_llama_cpp(demo):
    folder, chats, expected = demo
    assert in_llama_cpp(folder, chats) == expected


@exhaustive
def test_the_demo_answers_alike_in_ollama(ollama, demo):
    folder, chats, expected = demo
    ask = ollama(folder)
    replies = [ask(messages[1:]) for messages in chats]
    assert [(reply["message"]["content"], reply["prompt_eval_count"]) for reply in replies] == expected
    assert {reply["done_reason"] for reply in replies} == {"stop"}


@exhaustive
def test_a_dry_run_asks_the_converter(as_gguf, training, inputs, tmp_path, capsys):
    asked = as_gguf | {"output_dir": tmp_path / "never", "dry_run": True}
    run("export", model_name_or_path=training["model_name_or_path"], **asked)
    assert "knows the model and its tokenizer" in capsys.readouterr().out
    with pytest.raises(UserError, match="pre-tokenizer was not recognized"):
        run("export", model_name_or_path=inputs["model_name_or_path"], **asked)
    assert not (tmp_path / "never").exists()


def test_a_template_that_ollama_cannot_follow_gets_a_warning(capsys):
    numbered = "{% for m in messages %}{{ loop.index }}{{ m.content }}<|im_end|>{% endfor %}"
    assert "TEMPLATE" in modelfile(make_tokenizer(template=numbered), None, [], True)
    assert "only a chat's first question" in capsys.readouterr().err
    assert "TEMPLATE" not in modelfile(make_tokenizer(template="{{ messages[-1].content }}"), None, [], True)
    assert "Add a TEMPLATE" in capsys.readouterr().err
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    assert "user\n{{ .System }}\n\n{{ else }}" in modelfile(make_tokenizer(template=strict), None, [], True)
    assert not capsys.readouterr().err


def test_refusals_and_a_failed_converter_leave_an_earlier_export_whole(job, saved, tmp_path):
    adapter, base = sft(**job, max_steps=1).path, job["model_name_or_path"]
    merged = run("export", adapter_name_or_path=adapter, output_dir=tmp_path / "merged").path
    before = {path.name: path.read_bytes() for path in merged.iterdir()}
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('Model X is not supported')")
    usual = {"format": "gguf", "llama_cpp_dir": tmp_path, "output_dir": merged, "overwrite_output_dir": True}
    for options, cause in [
        ({"adapter_name_or_path": adapter}, r"(?s)status 1.*Model X is not supported.*update the checkout"),
        ({"adapter_name_or_path": adapter, "llama_cpp_dir": "none"}, "git clone"),
        ({"adapter_name_or_path": adapter, "llama_cpp_dir": base}, "there is no .*convert_hf_to_gguf.py"),
        ({"adapter_name_or_path": adapter, "merge": False}, "format has no effect without merge"),
        ({"adapter_name_or_path": adapter, "format": "safetensors"}, "llama_cpp_dir has no effect"),
        ({"adapter_name_or_path": base}, "Give it as model_name_or_path"),
        ({"model_name_or_path": adapter}, "Give it as adapter_name_or_path"),
        ({"model_name_or_path": merged}, "output_dir is also the input"),
        ({"model_name_or_path": saved("bert")}, "for models that generate text"),
    ]:
        with pytest.raises(UserError, match=cause):
            run("export", **usual | options)
    assert {path.name: path.read_bytes() for path in merged.iterdir()} == before
