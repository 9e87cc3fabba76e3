"""El-Gamal's harmony agent: maximum-entropy beliefs, Gibbs sampling (the heat bath) and annealing."""
