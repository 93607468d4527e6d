-- One HPC's gene sets, the surest first. Takes `--set hpc=N`.
SELECT cohort, hpc, gene_set, n_genes, nes, q, q_patient, label
FROM final.gsea_results
LEFT JOIN (SELECT hpc, label FROM final.hpc_labels) USING (hpc)
WHERE hpc = $hpc::INTEGER
ORDER BY cohort, q_patient, abs(nes) DESC, gene_set
