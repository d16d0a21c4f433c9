//! Writes and reads the sets of a GPU's counters in an environment variable. Successive windows take them in turn.

pub fn spell(sets: &[Vec<String>]) -> String {
    let sets: Vec<String> = sets.iter().map(|set| set.join(" ")).collect();
    sets.join(";")
}

pub fn parse(text: &str) -> Vec<Vec<String>> {
    let sets = text.split(';').map(|set| set.split_whitespace().map(String::from).collect::<Vec<_>>());
    sets.filter(|set| !set.is_empty()).collect()
}
