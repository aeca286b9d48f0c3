-- Initializes a run of a function under key rules, like namespace.lua. The rules are an argument of the call.

-- Most keys of a run have the stable prefix (stem) of the first key, and need no pattern matching.
local count, stem, stem_prefix = #keys
keys[count] = nil
home = keys[1]
if home then
  local tag, _, first, after = match_rule(home, true)
  if after then stem, stem_prefix = string.sub(first, 1, after - 1), '{' .. tag .. '}' end
  local stored_stem
  for i = 1, count - 1 do
    forwarded = forwarded * 2
    if forwarded >= 1 then
      forwarded = forwarded - 1
    else
      local stored, name = keys[i], first
      if i > 1 then
        stored_stem = stored_stem or stem and stem_prefix .. stem
        if stem and string.find(stored, stored_stem, 1, true) == 1 then
          name = string.sub(stored, #tag + 3)
        else
          name = select(3, match_rule(stored, true))
        end
      end
      name = name or stored
      keys[i] = name
      known[name] = stored
    end
  end
end

names = setmetatable(known, {__index = function(known, key)
  if type(key) ~= 'string' then $NON_STRING_KEY end
  local stored = key
  if stem and string.find(key, stem, 1, true) == 1 then
    stored = stem_prefix .. key
  else
    $RULE_FALLBACK
  end
  known[key] = stored
  return stored
end})
