//! Where Jinja2 and Python differ from MiniJinja. Each expected text is what transformers renders.

use serde_json::{Value, json};

use crate::Case;

fn options(case: &Case, template: &str) -> Value {
    let path = case.write("template.jinja", format!("<s>{template}"));
    let row = json!({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]});
    case.rows(&[row], json!({"chat_template_path": path, "allow_lost_content": true}))
}

#[test]
fn filters_methods_and_operators_give_pythons_text() {
    let case = Case::new();
    for (template, expected) in [
        (r"{{ 'a\n' | indent(2, first=true) }}b", "  a\nb"),
        (r"{{ 'a\n\nb\rc' | indent('>') }}|{{ 'a\n\nb' | indent(1, blank=true) }}", "a\n\n>b\n>c|a\n \n b"),
        (
            r#"{{ 'a' | safe + '<b>' }} {{ '"' + '<' | e }} {{ ('<' | safe) ~ '<' }} {{ ('<' | safe | trim) + "'" }}"#,
            "a&lt;b&gt; &#34;&lt; << <&#39;",
        ),
        (
            r#"{{ [1e-7, none, "it's", 'é\u00a0\n', (1,), {'k': true}, nothing] }}"#,
            r#"[1e-07, None, "it's", 'é\xa0\n', (1,), {'k': True}, Undefined]"#,
        ),
        (
            "{{ 1e16 ~ [2e-9] }} {{ [1e-7, none] | join(',') }} {{ {'a': 1}.items() }} {{ [1, 2, 3][1:] }}",
            "1e+16[2e-09] 1e-07,None dict_items([('a', 1)]) [2, 3]",
        ),
        (
            "{{ '%s|%r|%5.1f|%03d%%' % (1e-7, 'a', 2.25, 7) }} {{ '%(a)s' | format(a=none) }} {{ -7 % 3 }}",
            "1e-07|'a'|  2.2|007% None 2",
        ),
        ("{{ '{} {!r} {x:>3} {{}}'.format([1], 'a', x='b') }}", "[1] 'a'   b {}"),
        (
            r#"{{ "o'neil mc-x".title() }} {{ "o'neil mc-x" | title }} {{ 'ab' | center(5) }}|{{ '-7'.zfill(4) }}"#,
            "O'Neil Mc-X O'neil Mc-X   ab |-007",
        ),
        (
            r"{{ ' a  b c '.split(none, 1) }} {{ ' a  b c '.rsplit(maxsplit=1) }} {{ 'a\x0bb\r\n'.splitlines() }}",
            "['a', 'b c '] [' a  b', 'c'] ['a', 'b']",
        ),
        (
            "{{ 'éab'.find('b', -2) }} {{ 'abab'.count('a', 1) }} {{ 'ab'.endswith(('x', 'a'), 0, 1) }} {{ '½'.isalnum() }}",
            "2 1 True True",
        ),
        (
            "{{ 'the quick brownish fox' | wordwrap(6, wrapstring='/') }} {{ 'one two three' | truncate(9, leeway=0) }}",
            "the/quick /browni/sh fox one...",
        ),
        (
            "{{ 'x' | int }} {{ ' 1_0 ' | int }} {{ '0x1f' | int(base=16) }} {{ '3.7' | int }} {{ none | float }} {{ 3 | round(0, 'ceil') }}",
            "0 10 31 3 0.0 3.0",
        ),
        (
            "{{ {'b': 1, 'É': 2, 'é': 0} | dictsort }} {{ {'a': 2, 'b': 1} | dictsort(false, 'value') }} {{ ['b', 'A', 'a'] | unique | list }}",
            "[('b', 1), ('É', 2), ('é', 0)] [('b', 1), ('a', 2)] ['b', 'A']",
        ),
        (
            "{{ [{'x': 2}, {'x': 1}, {'x': 2}] | groupby('x') }} {{ [3, 1] | sort(true) }} {{ [1, 2, 3] | batch(2, 0) | list }}",
            "[(1, [{'x': 1}]), (2, [{'x': 2}, {'x': 2}])] [3, 1] [[1, 2], [3, 0]]",
        ),
        (
            "{{ 'true' if [] | select }} {{ none | map('upper') | list }} {% set once = [1] | map('string') %}{{ once | join }}.{{ once | join }}",
            "true [] 1.",
        ),
        (
            "{{ {'items': 1}.items is mapping }} {{ 'method' if {}['items'] }} {{ {'pop': 1}.pop }}. {{ {'title': 'a'}.title }}",
            "False method . a",
        ),
        (
            "{{ true is number }} {{ namespace() is mapping }} {{ {} is sequence }} {{ nothing | length }} {{ 0 < 1 < 2 }}",
            "True False True 0 True",
        ),
        (
            "{% macro f(a, b=a) %}[{{ b }}]{% endmacro %}{{ f(1) }}{{ f(1, nothing) }}{{ f(1, b=2) }}",
            "[1][][2]",
        ),
        (
            "{% set x %}{% set y = 1 %}a{% endset %}{{ x }}{{ y }}{% for c in 'ab' %}{{ loop.last }}{% endfor %}",
            "aFalseTrue",
        ),
        (
            r"{{ '\/\U0001F642' }} {{ {1: 1e999, none: (1,)} | tojson }}",
            r#"\/🙂 {"1": Infinity, "null": [1]}"#,
        ),
    ] {
        assert_eq!(case.shown(&options(&case, template)), [format!("<s>⟦{expected}⟧")], "{template}");
    }
}

#[test]
fn what_fails_in_python_fails() {
    let case = Case::new();
    for (template, message) in [
        ("{% set l = [] %}{{ l.append(1) }}", "transformers forbids"),
        ("{{ {'a': 1}.pop('a') }}", "transformers forbids"),
        ("{{ {}.update(a=1) }}", "transformers forbids"),
        ("{% for x in none %}{% endfor %}", "an iterable is needed, not None"),
        ("{{ nothing[1:] }}", "not Undefined"),
        ("{{ 'a' + 1 }}", "cannot be added"),
        ("{{ none < 1 }}", "cannot be compared"),
        ("{{ [1, 'a'] | sort }}", "cannot be compared"),
        ("{{ 1 in 'a1' }}", "a string is needed"),
        ("{{ ','.join([1]) }}", "a string is needed"),
        ("{{ [1] | select | length }}", "length"),
        ("{{ {'a': 1}.keys() | tojson }}", "no JSON form"),
        ("{{ 'a b' | split }}", "unknown filter"),
    ] {
        case.refuses(&options(&case, template), message);
    }
}

#[test]
fn what_cannot_be_matched_is_refused() {
    let case = Case::new();
    for template in [
        "{{ [1] | select }}",
        "{{ ('<' | safe).replace('<', '>') }}",
        "{{ 'a well-known fact' | wordwrap(8) }}",
        "{{ '²'.isdigit() }}",
        "{% autoescape true %}{% endautoescape %}",
    ] {
        case.refuses(&options(&case, template), "is not supported");
    }
}
