//! `--help`, the man pages and the completions.

use perftap_tests::*;

fn verbs(lab: &Lab) -> Vec<String> {
    let help = lab.sh("perftap --help").out;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let verbs: Vec<String> =
        listed.filter_map(|line| Some(line.strip_prefix("  ")?.split_once(' ')?.0.into())).collect();
    assert!(verbs.len() > 15, "{help}");
    verbs.into_iter().filter(|verb| !["", "help"].contains(&verb.as_str())).collect()
}

#[test]
fn every_verb_has_an_example_a_man_page_and_a_place_in_the_manual() {
    let lab = Lab::new();
    lab.sh("perftap man man/man1");
    let manual = std::fs::read_to_string(repository().join("docs/commands.md")).unwrap();
    for verb in verbs(&lab) {
        let help = lab.sh(&format!("perftap {verb} --help")).out;
        assert_says(help.split_once("\nExample").unwrap_or_default().1, &[&format!("perftap {verb}")]);
        assert_says(&lab.sh(&format!("cat man/man1/perftap-{verb}.1")).out, &[".SH SYNOPSIS", "Example"]);
        assert_says(&manual, &[&format!("`{verb}")]);
    }
}

#[test]
fn bash_completes_verbs_and_options() {
    let lab = Lab::new();
    let complete = |words: &str| {
        let script = format!(
            "source <(perftap completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _perftap perftap ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        lab.sh(&format!("bash -c '{script}'")).out
    };
    assert_eq!(complete("perftap a"), "attach arm annotate\n");
    assert_eq!(complete("perftap start --ke"), "--keep\n");
    for shell in ["zsh", "fish"] {
        assert_says(&lab.sh(&format!("perftap completions {shell}")).out, &["fail-if"]);
    }
}
