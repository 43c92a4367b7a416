//! Splits a job's ranks into process groups of one size.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankGroups {
    /// Each group lists its members' global ranks, in the order of their ranks within it.
    groups: Vec<Vec<usize>>,
}

impl RankGroups {
    /// Returns one group of all ranks.
    pub fn world(ranks: usize) -> Self {
        Self { groups: vec![(0..ranks).collect()] }
    }

    /// Returns the two axes of the device mesh: the groups that shard a model among `shards` ranks, and the groups that
    /// replicate one shard. Ranks of one machine shard together where they can, however the launcher numbered them.
    /// `machines` gives each rank's machine.
    pub fn mesh(machines: &[usize], shards: usize) -> [Self; 2] {
        assert!(machines.len().is_multiple_of(shards));
        let mut order: Vec<usize> = (0..machines.len()).collect();
        if 1 < shards && shards < order.len() {
            order.sort_by_key(|&rank| machines[rank]);
        }
        let column = |shard| order.iter().copied().skip(shard).step_by(shards).collect();
        [order.chunks(shards).map(Vec::from).collect(), (0..shards).map(column).collect()]
            .map(|groups| Self { groups })
    }

    pub(crate) fn group_of(&self, rank: usize) -> &[usize] {
        self.groups.iter().find(|group| group.contains(&rank)).expect("every rank is in a group")
    }

    /// Returns the rank's number within its group, and the group's size.
    pub fn rank_and_size(&self, rank: usize) -> (usize, usize) {
        let group = self.group_of(rank);
        (group.iter().take_while(|&&member| member != rank).count(), group.len())
    }

    /// Whether any group has members on two machines.
    pub(crate) fn spans(&self, machines: &[usize]) -> bool {
        self.groups.iter().any(|group| group.iter().any(|&rank| machines[rank] != machines[group[0]]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_stay_on_a_machine_however_ranks_are_numbered() {
        for (machines, own, same) in
            [([0, 0, 0, 1, 1, 1], [3, 4, 5], [0, 3]), ([0, 1, 0, 1, 0, 1], [1, 3, 5], [2, 3])]
        {
            let [shards, replicas] = RankGroups::mesh(&machines, 3);
            assert_eq!((shards.group_of(3), replicas.group_of(3)), (&own[..], &same[..]));
            assert!(!shards.spans(&machines) && replicas.spans(&machines));
            assert_eq!(replicas.rank_and_size(3), (1, 2));
        }
    }

    #[test]
    fn full_sharding_and_none_use_the_whole_job() {
        let ([full, _], [_, none]) = (RankGroups::mesh(&[0, 1, 0, 1], 4), RankGroups::mesh(&[0, 1, 0, 1], 1));
        assert_eq!([full, none], [RankGroups::world(4), RankGroups::world(4)]);
    }
}
