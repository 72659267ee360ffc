//! The most probable tokens at one place.

/// The `count` most probable ids in order, the lower first among equals, each with its natural log-probability.
/// `chosen` is an id whose log-probability is known, which spares a second pass of exponentials.
pub(super) fn top_logprobs(logits: &[f32], count: usize, (chosen, logprob): (u32, f32)) -> Vec<(u32, f64)> {
    let mut best: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (id, &logit) in (0..).zip(logits) {
        if best.len() < count || best.last().is_some_and(|&(_, least)| logit > least) {
            best.insert(best.partition_point(|&(_, other)| other >= logit), (id, logit));
            best.truncate(count);
        }
    }
    let relative = |logit: f32| f64::from(logit) - f64::from(logits[chosen as usize]);
    best.into_iter().map(|(id, logit)| (id, (f64::from(logprob) + relative(logit)).min(0.0))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_in_order_with_their_share() {
        let logits = [1.0, 3.0, 0.0, 3.0, 2.0];
        assert_eq!(top_logprobs(&logits, 3, (2, -4.0)), [(1, -1.0), (3, -1.0), (4, -2.0)]);
        assert_eq!(top_logprobs(&logits, 9, (2, -4.0)).len(), 5);
    }
}
