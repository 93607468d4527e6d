-- Each model's HPCs by SHAP rank, with their direction, stability and owner.
SELECT
    cohort, model, rank, hpc, direction, mean_abs_shap, super_cluster, mean_jaccard, owned_by,
    caution, label
FROM final.hpc_importance JOIN final.super_clusters USING (hpc)
LEFT JOIN final.hpc_cautions USING (hpc)
LEFT JOIN (SELECT hpc, label FROM final.hpc_labels) USING (hpc)
ORDER BY model, cohort, rank
