-- Each model's HPCs by SHAP rank, with their direction, stability and owner.
SELECT
    cohort, model, rank, hpc, direction, mean_abs_shap, super_cluster,
    (SELECT avg(jaccard) FROM final.hpc_stability s WHERE s.hpc = i.hpc) AS mean_jaccard,
    (
        SELECT string_agg(source_kind || ' ' || source, ', ' ORDER BY source_kind)
        FROM final.hpc_ownership o WHERE o.hpc = i.hpc AND is_owned
    ) AS owned_by,
    label
FROM final.hpc_importance i JOIN final.super_clusters USING (hpc)
LEFT JOIN (SELECT hpc, label FROM final.hpc_labels) USING (hpc)
ORDER BY model, cohort, rank
