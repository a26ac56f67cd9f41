MUTATIONS = {
    "transport by the inverse rotation": (
        "_geometry/connection.py",
        "[a + signs * d, c - signs * b]",
        "[a + signs * d, signs * b - c]",
        "rotation_field",
    ),
    "transport without reflections": (
        "_geometry/connection.py",
        "        return is_opposed\n",
        "        return is_opposed & False\n",
        "moebius_strip_is_continuous",
    ),
    "a time step that underflows": ("_heat/vectors.py", "if not underflows.any():", "if True:", "long_spiral"),
    "a solve without the gradient of its matrix": (
        "_linalg/solve.py",
        "-ctx.pattern.sample_product(",
        "0 * ctx.pattern.sample_product(",
        "gradients_agree_with_finite_differences and transport",
    ),
    "a Jacobi field without curvature": (
        "_stochastic/exp_map.py",
        "length * curvature * midpoint_spread",
        "0 * midpoint_spread",
        "exp_maps_and_their_gradients and mesh",
    ),
    "a geodesic that ignores a cloud's boundary": (
        "_stochastic/exp_map.py",
        "(boundary_lengths < lengths)",
        "(boundary_lengths < 0)",
        "stops_at_the_boundary",
    ),
    "a path that is not straightened": ("_heat/geodesic_path.py", "range(step_count)", "range(1)", "is_a_great_circle"),
    "a Matérn kernel without its shortest times": (
        "_heat/matern.py",
        "(log_weights[:shorter_count] + growth).exp()",
        "log_weights[:shorter_count].exp()",
        "kernel_of_the_sphere",
    ),
    "fields with the kernel's exponent": (
        "_heat/matern.py",
        "build_quadrature(0.5)",
        "build_quadrature(1.0)",
        "covariance_of_the_kernel",
    ),
}
