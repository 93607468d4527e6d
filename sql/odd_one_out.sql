-- Success in the odd-one-out test by HPC, where chance is 1/3. A row without an HPC is of all.
SELECT
    cohort, assessor, hpc, n_questions, n_right, success_rate, low, high, is_above_chance,
    median_seconds, label
FROM final.odd_one_out_results
LEFT JOIN (SELECT hpc, label FROM final.hpc_labels) USING (hpc)
ORDER BY cohort, assessor, hpc NULLS FIRST
