//! Chat templates and assistant-only masks. Expected renderings are those of Python's Jinja under transformers.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};
use shardtune_data::{DataOptions, Split, add_tokens, prepare};

use crate::{Case, LIMITS, assert_warns, seeded};

fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect::<Value>()})
}

fn two_exchanges() -> Value {
    chat(&[("user", "q"), ("assistant", "a"), ("user", "r"), ("assistant", "b")])
}

impl Case {
    fn templated(&self, template: &str, row: Value, assistant_only_loss: bool) -> Value {
        let path = self.write("template.jinja", template);
        // These templates write only what their test needs.
        let options = json!({"chat_template_path": path, "assistant_only_loss": assistant_only_loss, "allow_lost_content": true});
        self.rows(&[row], options)
    }
}

#[test]
fn templates_render_as_in_python() {
    let case = Case::new();
    let row = json!({
        "messages": [{"role": "user", "content": "\u{1c} a-b-c ", "name": null, "reasoning": "hm"}, {"role": "assistant", "content": "a"}],
        "tools": r#"[{"z": "<é>", "a": [1, 2.0, 1e-7, 1e16, null, true, {}]}]"#,
        "chat_template_kwargs": {"mood": "calm", "tiny": 0.00001},
    });
    for (template, expected) in [
        ("{{ tools[0] | tojson }}", r#"{"z": "<é>", "a": [1, 2.0, 1e-07, 1e+16, null, true, {}]}"#),
        ("{{ {'b': [1], 'a': {} } | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"a\": {}\n}"),
        (
            "{{ {'b': '🙂', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":1,"b":"\ud83d\ude42"}"#,
        ),
        (
            "{{ mood }} {{ tiny }} {{ tiny | string }} {{ none }} {{ [true, 'x'] }}",
            "calm 1e-05 1e-05 None [True, 'x']",
        ),
        (
            "{{ messages[0].content | trim }}.{{ messages[0].content.strip().rsplit('-', 1) }}",
            "a-b-c.['a-b', 'c']",
        ),
        ("{{ 'a=b'.partition('=')[2] }}{{ 'xy'.removeprefix('x') }}{{ 'éa'.index('a') }}", "by1"),
        ("{{ 'name' in messages[0] }} {{ messages[0].reasoning_content }} {{ eos_token }}", "False hm </s>"),
        ("{{ none is iterable }} {{ 'a' is sequence }} {{ documents is none }}", "False True True"),
        ("{{ strftime_now('%Y-%m-%d') | length }}", "10"),
        ("\r\n  {% for i in [1, 2] %}\r\n{{ i }}{% break %}\r\n  {% endfor %}\r\n.\r\n", "\n1."),
        ("{% set x = 1 %}a {%- generation -%} b{% set x = 2 %}\n{% endgeneration %}\n{{ x }}", "ab1"),
    ] {
        let options = case.templated(&format!("<s>{template}"), row.clone(), false);
        assert_eq!(case.shown(&options), [format!("<s>⟦{expected}⟧")], "{template}");
    }
}

#[test]
fn a_template_can_neither_read_files_nor_run_forever() {
    let case = Case::new();
    let secret = case.write("secret.txt", "secret");
    for (template, message) in [
        (format!("{{% include '{secret}' %}}"), "syntax error"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{{ ('x' * 64000) | length }}{% endfor %}{% endfor %}".into(), "runs too long"),
        ("{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}".into(), "runs too long"),
        ("{{ 'x'.center(10 ** 12) }}".into(), "runs too long"),
        ("{{ ('\\n' * 999) | indent('x' * 999999, blank=true) }}".into(), "runs too long"),
        ("{{ range(999) | join('x' * 999999) }}".into(), "runs too long"),
        (format!("{{{{ 1{} }}}}", " - 1".repeat(200)), "nested too deeply"),
        ("{% for a in [1] %}{% with %}{% continue %}{% endwith %}{% endfor %}".into(), "cannot leave a block"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        ("{% set n = namespace() %}{% set n.me = n %}{{ n | tojson }}".into(), "the chat template fails"),
        ("\n{{ raise_exception('Roles must alternate') }}".into(), "line 1: the chat template fails at its line 2: Roles must"),
    ] {
        case.refuses(&case.templated(&template, two_exchanges(), false), message);
    }
}

#[test]
fn the_assistant_is_found_in_templates_of_many_styles() {
    let case = Case::new();
    for (template, expected) in [
        (
            "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
            "[q]⟦ a</s>⟧[r]⟦ b</s>⟧",
        ),
        (
            "{%- for m in messages -%}\n  {{ m.role[0] }}:{{ m.content }}<end>{{ 'a:' if loop.last and add_generation_prompt }}\n{%- endfor -%}",
            "u:q<end>a:⟦a<end>⟧u:r<end>a:⟦b<end>⟧",
        ),
        (
            "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}{{ '<a>' if add_generation_prompt else eos_token }}",
            "<u>q<end><a>⟦a<end>⟧<u>r<end><a>⟦b<end></s>⟧",
        ),
        (
            "{% for m in messages %}{{ m.content }}{{ '->' if m.role == 'user' else '<end>' }}{% endfor %}",
            "q->⟦a<end>⟧r->⟦b<end>⟧",
        ),
        // A macro's loop over the messages gives a value, and another writes the turns.
        (
            "{% macro last(ms) %}{% for m in ms %}{% if loop.last %}{{ loop.index0 }}{% endif %}{% endfor %}{% endmacro %}\
             {{ last(messages) | int }}{% for m in messages %}>{{ m.content }}<end>{% endfor %}{{ '>' if add_generation_prompt }}",
            "3>q<end>>⟦a<end>⟧>r<end>>⟦b<end>⟧",
        ),
        (
            "{% macro all() %}{% for m in messages %}>{{ m.content }}<end>{% endfor %}{% endmacro %}{{ all() }}{{ '>' if add_generation_prompt }}",
            ">q<end>>⟦a<end>⟧>r<end>>⟦b<end>⟧",
        ),
        (
            "{% for m in messages %}>{{ m.content }}<end>{% continue %}{% endfor %}.{{ '>' if add_generation_prompt }}",
            ">q<end>>⟦a<end>⟧>r<end>>⟦b<end>⟧.",
        ),
        // The user's turn writes the generation prompt, and chooses its reasoning tag.
        (
            "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' }}\
             {% if m.role == 'user' and not loop.last %}<a></think>{% endif %}{% endfor %}{{ '<a><think>' if add_generation_prompt }}",
            "q<a></think>⟦a<end>⟧r<a></think>⟦b<end>⟧",
        ),
        // Only the next speaker's token ends a turn.
        (
            "{% for m in messages %}<|{{ m.role[0] }}|>{{ m.content }}{% endfor %}{{ '<|a|>' if add_generation_prompt }}",
            "<|u|>q<|a|>⟦a<|u|>⟧r<|a|>⟦b<|u|>⟧",
        ),
        (
            "{% for m in messages %}>{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}<end>{% endgeneration %}.{% endif %}{% endfor %}",
            ">q>⟦a<end>⟧.>r>⟦b<end>⟧.",
        ),
    ] {
        assert_eq!(case.shown(&case.templated(template, two_exchanges(), true)), [expected], "{template}");
    }
}

#[test]
fn earlier_turns_keep_their_reasoning_when_they_are_trained() {
    let case = Case::new();
    let template = "{% set ns = namespace(last_query_index=messages | length - 2) %}{% for m in messages %}{{ m.role[0] }}:\
        {% if m.role == 'assistant' %}{% if loop.index0 > ns.last_query_index %}\
        {% if loop.last or (not loop.last and reasoning_content) %}(think){% endif %}{% endif %}{% endif %}\
        {{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}";
    let shown = |masked| case.shown(&case.templated(template, two_exchanges(), masked));
    assert_eq!(shown(false), ["u⟦:q<end>a:a<end>u:r<end>a:(think)b<end>⟧"]);
    assert_eq!(shown(true), ["u:q<end>a:⟦(think)a<end>⟧u:r<end>a:⟦(think)b<end>⟧"]);
}

#[test]
fn a_generation_prompt_that_opens_the_reasoning_is_not_trained() {
    let case = Case::new();
    let row =
        chat(&[("user", "q"), ("assistant", "a"), ("user", "r"), ("assistant", "<think>\nhm</think>b")]);
    let shown = |turn: &str| {
        let template = format!(
            "{{% set ns = namespace(last_query_index=messages | length - 2) %}}{{% for m in messages %}}{{{{ m.role[0] }}}}:\
             {{% set content = m.content %}}{turn}{{{{ content }}}}<end>{{% endfor %}}{{{{ 'a:<think>\\n' if add_generation_prompt }}}}"
        );
        case.shown(&case.templated(&template, row.clone(), true))
    };
    assert_eq!(shown(""), ["u:q<end>a:⟦a<end>⟧u:r<end>a:<think>\n⟦hm</think>b<end>⟧"]);
    let as_qwen = "{% if m.role == 'assistant' and loop.index0 > ns.last_query_index and '</think>' not in content %}\
        {{ '<think>\\n\\n</think>' }}{% endif %}";
    assert_eq!(
        shown(as_qwen),
        ["u:q<end>a:<think>\n\n⟦</think>a<end>⟧u:r<end>a:<think>\n⟦hm</think>b<end>⟧"]
    );
}

#[test]
fn reasoning_that_deepseek_r1_drops_is_kept_when_it_is_trained() {
    let case = Case::new();
    let template = "{% for m in messages %}{{ m.role[0] }}:{% set content = m.content %}\
        {% if '</think>' in content %}{% set content = content.split('</think>')[-1] %}{% endif %}\
        {{ content }}<end>{% endfor %}{{ 'a:<think>\\n' if add_generation_prompt }}";
    let row = json!({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "reasoning": "hm"}]});
    let options =
        json!({"chat_template_path": case.write("template.jinja", template), "assistant_only_loss": true});
    assert_eq!(case.shown(&case.rows(&[row], options)), ["u:q<end>a:<think>\n⟦hm\n</think>\n\na<end>⟧"]);
}

#[test]
fn results_are_never_trained_wherever_they_are_written() {
    let case = Case::new();
    let row = chat(&[("user", "q"), ("assistant", "call"), ("tool", "result"), ("assistant", "a")]);
    for (template, expected) in [
        // The reply closes the results, and has no header.
        (
            "{% for m in messages %}{% if m.role == 'assistant' %}{{ ']' if loop.previtem.role == 'tool' else 'a:' }}\
             {{ m.content }}<end>{% else %}{{ '[' if m.role == 'tool' }}{{ m.content }}{% endif %}{% endfor %}\
             {{ ']' if messages[-1].role == 'tool' else 'a:' if add_generation_prompt }}",
            "qa:⟦call<end>⟧[result]⟦a<end>⟧",
        ),
        (
            "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% if m.content == 'call' %}\
             <|tool_response>{{ messages[2].content }}<tool_response|>{% else %}<end>{% endif %}{% endfor %}",
            "q<end>⟦call<|tool_response>⟧result<tool_response|>⟦a<end>⟧",
        ),
        (
            "{% set ns = namespace(all=[]) %}{% for m in messages %}\
             {% set ns.all = ns.all + [dict(m, role='user') if m.role == 'tool' else m] %}{% endfor %}\
             {% for m in ns.all %}{{ m.content }}<end>{% endfor %}",
            "q<end>⟦call<end>⟧result<end>⟦a<end>⟧",
        ),
    ] {
        assert_eq!(case.shown(&case.templated(template, row.clone(), true)), [expected], "{template}");
    }
}

#[test]
fn templates_that_need_parts_or_tools_are_probed_with_them() {
    let case = Case::new();
    let message_of = |role, text| json!({"role": role, "content": [{"type": "text", "text": text}]});
    let tool = json!({"type": "function", "function": {"name": "tide"}});
    let row = json!({"messages": [message_of("user", "q"), message_of("assistant", "a")], "tools": [tool]});
    let template = "{% for tool in tools %}{{ tool.function.name }}:{% endfor %}\
        {% for m in messages %}{{ m.content[0].text }}<end>{% endfor %}";
    assert_eq!(case.shown(&case.templated(template, row, true)), ["tide:q<end>⟦a<end>⟧"]);
}

#[test]
fn uncertain_spans_are_refused() {
    let case = Case::new();
    let with_tool = chat(&[("user", "q"), ("assistant", "call"), ("tool", "result"), ("assistant", "a")]);
    for (template, message) in [
        ("{{ messages | map(attribute='content') | join('<end>') }}", "writes 0 turns for 2"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "nothing that ends the assistant's turn"),
        (
            "{% filter trim %}{% for m in messages %} {{ m.content }}<end>{% endfor %}{% endfilter %}",
            "reworks",
        ),
        (
            "{% for m in messages %}{{ m.content }}<end>{% endfor %}{{ '>' if add_generation_prompt }}",
            "does not begin with",
        ),
        (
            "{% for m in messages %}{% if m.role == 'assistant' %}{{ loop.previtem.content }}{{ m.content }}<end>{% endif %}{% endfor %}",
            "each message in its own turn",
        ),
        (
            "{% for m in messages %}{% if m.role != 'tool' %}{{ m.content }}<end>{% endif %}\
             {% if not loop.last and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}{% endif %}{% endfor %}",
            "a tool's result no turn of its own",
        ),
    ] {
        let options = case.templated(template, with_tool.clone(), true);
        case.refuses(&options, message);
        case.refuses(&options, "Put {% generation %}");
    }
    let never_marks = "{% if false %}{% generation %}{% endgeneration %}{% endif %}{{ messages }}";
    case.refuses(&case.templated(never_marks, two_exchanges(), true), "finds no turn of the assistant's");
}

#[test]
fn an_untrained_end_of_turn_is_warned_of() {
    let case = Case::new();
    let template =
        "{% for m in messages %}>{% generation %}{{ m.content }}{% endgeneration %}<end>{% endfor %}";
    let prepared = case.prepare(&case.templated(template, two_exchanges(), true));
    assert_warns(&prepared, "The end token <end> is never a target");
    assert_eq!(prepared.chat_template.as_deref(), Some(template));
}

#[test]
fn templates_come_from_the_model_by_name_or_from_another_model() {
    let named =
        json!([{"name": "default", "template": "<s>plain"}, {"name": "tool_use", "template": "<s>tools"}]);
    let (case, bare) = (Case::with_config(json!({"chat_template": named})), Case::with_config(json!({})));
    let with_tools = |tools| json!({"messages": two_exchanges()["messages"], "tools": tools});
    let rows = [with_tools(json!([])), with_tools(json!([{}]))];
    assert_eq!(
        case.shown(&case.rows(&rows, json!({"allow_lost_content": true}))),
        ["<s>⟦plain⟧", "<s>⟦tools⟧"]
    );
    bare.refuses(&bare.rows(&rows, json!({})), "the model has no chat template");
    assert_eq!(
        bare.shown(
            &bare.rows(
                &rows[..1],
                json!({"chat_template_path": case.path("model"), "allow_lost_content": true})
            )
        ),
        ["<s>⟦plain⟧"]
    );
}

#[test]
fn a_borrowed_template_is_loaded_only_once() {
    let (mut case, template_tokenizer) = (Case::with_config(json!({})), Case::new());
    let options =
        json!({"chat_template_path": template_tokenizer.path("model"), "cache_dir": case.path("cache")});
    let options = case.rows(&[two_exchanges()], options);
    let expected = case.prepare(&options);

    let mut options: DataOptions = serde_json::from_value(options).unwrap();
    options.template_override = add_tokens(&options, &mut case.tokenizer, LIMITS.vocab_size).unwrap();
    std::fs::remove_dir_all(template_tokenizer.path("model")).unwrap();
    assert_eq!(prepare(&options, Split::Train, &case.tokenizer, LIMITS, |_| Vec::new()).unwrap(), expected);
}

/// Whatever a message holds, the template's own words included, the mask is the assistant's turns and no more.
#[test]
fn the_mask_is_exactly_the_assistants_turns() {
    let case = Case::new();
    let words = ["<turn>", "<end>", "assistant:", "user:", "\n", " ", "é", "x", "{{ m }}", "\u{fdd0}a"];
    let content =
        prop::collection::vec(prop::sample::select(words.to_vec()), 0..6).prop_map(|words| words.concat());
    let turn = (prop::sample::select(vec!["system", "user", "assistant", "tool"]), content);
    let check = |chats: Vec<Vec<(&str, String)>>| {
        let (mut rows, mut expected) = (Vec::new(), Vec::new());
        for turns in &chats {
            let turns: Vec<_> =
                turns.iter().map(|(role, text)| (*role, &**text)).chain([("assistant", "")]).collect();
            let show = |&(role, text): &(&str, &str)| match role {
                "assistant" => format!("<turn>assistant:⟦{text}<end>\n⟧"),
                _ => format!("<turn>{role}:{text}<end>\n"),
            };
            expected.push(turns.iter().map(show).collect::<String>());
            rows.push(chat(&turns));
        }
        prop_assert_eq!(case.shown(&case.rows(&rows, json!({"assistant_only_loss": true}))), expected);
        Ok(())
    };
    TestRunner::new(seeded(12))
        .run(&prop::collection::vec(prop::collection::vec(turn, 0..6), 1..30), check)
        .unwrap();
}
